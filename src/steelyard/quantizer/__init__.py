"""Writing smaller models, and measuring what that costs."""
