"""Images with boxes, as Pascal VOC, COCO and YOLO store them."""
