"""Makes bundles from the checkpoints that the authors of MeanVC and MeanVC 2 publish."""
