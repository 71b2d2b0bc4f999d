"""What the experiments on text share: corpora, batches and scores."""
