"""Pure maths on one block, dense or CSR."""
