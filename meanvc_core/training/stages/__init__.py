"""Each stage is one way of learning. `run` drives any of them."""
