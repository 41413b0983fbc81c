from apogee.ops.index_mul import IndexMul2d_, IndexMul2dBackward_, index_mul_2d

index_mul_2d_backward = IndexMul2dBackward_.apply
