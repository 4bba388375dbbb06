"""Where does a tensor live, and how is it summed? The mesh, DDP, FSDP, the fixed order, and precision."""
