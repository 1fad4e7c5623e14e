arch: YOLO
draw_threshold: 0.5
Preprocess:
- {type: Resize, target_size: [96, 96], keep_ratio: false, interp: 2}
- {type: NormalizeImage, mean: [0.5, 0.5, 0.5], std: [0.25, 0.25, 0.25], is_scale: true}
- {type: Permute}
label_list: [circle, square, triangle]
