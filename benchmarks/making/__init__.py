"""Runs the steps that make data on real files, for their quality and their time beside their library's own.

    apt-get install tuxpaint-stamps-default opencv-doc fonts-dejavu-core && pip install scikit-image
    python -m benchmarks.making ocr faces shots concepts leaks templates translate instructions video_captions server

The files are Tux Paint's stamps (GPL 2) and OpenCV's sample pictures and videos (BSD).
"""
