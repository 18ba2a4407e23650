"""Internal. Perplexity, KL divergence and the report."""
