"""What runs inside torchrun's agent."""
