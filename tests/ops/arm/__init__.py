"""The C kernels for Arm, cross-compiled and run under qemu-user."""
