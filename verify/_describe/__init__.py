"""What the user says about a kernel: arguments and settings, validated into a `Description`."""
