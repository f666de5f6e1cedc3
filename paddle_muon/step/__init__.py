"""One step: which pieces are here, whether to step, and the batches that carry it out."""
