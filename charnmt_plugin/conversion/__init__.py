"""Import from upstream fairseq, and export to upstream fairseq and CTranslate2."""
