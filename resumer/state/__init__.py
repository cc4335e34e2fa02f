"""Live Paddle objects to named tensors and back. The only place that touches Paddle's private attributes."""
