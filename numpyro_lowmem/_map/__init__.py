"""A function of one draw, mapped over many draws a batch at a time."""
