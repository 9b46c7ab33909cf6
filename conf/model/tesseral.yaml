name: tesseral
