name: schnet
