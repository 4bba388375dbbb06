"""What is a run at this step? The parts that a checkpoint holds, and putting them back."""
