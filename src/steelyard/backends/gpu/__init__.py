"""What the back ends for GPUs share. Nothing here imports a driver."""
