"""Who holds blocks, who runs next, and what a step costs."""
