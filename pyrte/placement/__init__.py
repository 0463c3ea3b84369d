"""Where ranks go: the files that users write, and the policies that fill hosts and cores."""
