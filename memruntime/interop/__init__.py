"""Memory that is shared with other code: exports, adoption and DLPack."""
