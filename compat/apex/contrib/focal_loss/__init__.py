from apex.contrib.focal_loss import focal_loss
