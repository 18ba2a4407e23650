"""Internal. Perplexity and KL divergence, and the text that they are measured on."""
