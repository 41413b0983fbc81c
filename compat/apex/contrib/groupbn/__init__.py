from apex.contrib.groupbn.batch_norm import BatchNorm2d_NHWC
