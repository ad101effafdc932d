"""An operator as stages that a schedule can arrange, with the regions they cover and the proof of their bounds."""
