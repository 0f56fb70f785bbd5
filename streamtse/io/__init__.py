"""Reading and writing files: audio containers, lists, and safe replacement."""
