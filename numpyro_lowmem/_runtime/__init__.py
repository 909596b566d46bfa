"""Options, the memory budget, devices, messages, and the types that the layers share."""
