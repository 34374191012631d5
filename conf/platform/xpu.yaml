name: xpu
