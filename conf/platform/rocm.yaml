name: rocm
