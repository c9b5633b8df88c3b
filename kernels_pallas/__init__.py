"""The home of GPU kernels. There are none yet: every backend runs on the host."""
