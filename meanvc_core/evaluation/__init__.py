"""Scores a bundle. Nothing in training imports this: a judge must never be a loss."""
