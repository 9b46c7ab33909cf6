"""Make frames that a data set lacks, and have a calculator label them."""
