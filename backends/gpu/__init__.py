"""What CUDA and ROCm share. Torch calls both `cuda`."""
