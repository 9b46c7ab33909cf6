from mlip.audit.summary import summary_lines as summary_lines
