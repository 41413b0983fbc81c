from apogee.ops.focal_loss import FocalLoss, focal_loss
