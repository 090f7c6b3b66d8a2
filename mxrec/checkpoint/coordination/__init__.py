"""How saves and loads wait for other ranks, for a shared folder, and for each other."""
