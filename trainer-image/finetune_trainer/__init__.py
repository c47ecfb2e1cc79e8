"""What runs in a training pod: launcher, then torchrun, then workers. Nothing here is public."""
