from apogee.distributed._zero import DistributedFusedAdam
