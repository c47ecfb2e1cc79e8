"""What every process of a training pod needs: its environment, its channel to the launcher, errors and logging."""
