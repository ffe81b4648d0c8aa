"""The networks of MeanVC and MeanVC 2: a recogniser's encoder, a mean-flow DiT, and Vocos."""
