"""The faulty kernels: changes to the correct ones."""
