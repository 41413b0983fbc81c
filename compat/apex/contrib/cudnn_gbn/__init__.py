from apex.contrib.cudnn_gbn.batch_norm import GroupBatchNorm2d
