"""Reading and scoring in Ray, and a Ray instance on this machine."""
