"""MorphEval (Burlot and Yvon, 2017) for German and Czech."""
