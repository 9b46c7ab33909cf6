name: klsoap
