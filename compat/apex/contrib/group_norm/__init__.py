from apex.contrib.group_norm.group_norm import GroupNorm
