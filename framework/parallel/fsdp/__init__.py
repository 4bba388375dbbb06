"""`distributed.shard`: each rank holds some rows of every weight, on torch's FSDP2."""
