from apex.contrib.index_mul_2d.index_mul_2d import index_mul_2d
