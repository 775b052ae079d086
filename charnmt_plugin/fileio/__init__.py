"""Reading text, atomic writes, locks and progress bars."""
