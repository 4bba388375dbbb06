"""`checkpoint.mirror`: a copy of a run in object storage, from which it can go on anywhere."""
