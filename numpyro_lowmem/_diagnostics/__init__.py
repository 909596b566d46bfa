"""Summaries, R-hat, effective sample sizes and PSIS, computed tile by tile."""
