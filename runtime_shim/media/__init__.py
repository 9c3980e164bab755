"""Images and audio, from the files that people have to the arrays that models take."""
