attn_layer(report COLD
  SOURCES annotations.cpp baseline.cpp destination.cpp explain.cpp holds.cpp html.cpp json_report.cpp junit.cpp legacy.cpp
          markup.cpp merge.cpp needs.cpp pictures.cpp progress.cpp terminal.cpp triggers.cpp wording.cpp
  USES attn_trial
  PRIVATE attn_io)
